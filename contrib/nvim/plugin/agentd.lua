vim.api.nvim_create_user_command("Agentd", function(command)
  require("agentd").command(command)
end, {
  desc = "Talk to agentd",
  nargs = "*",
  range = true,
  complete = function(lead, line, position)
    return require("agentd").complete(lead, line:sub(1, position))
  end,
})
