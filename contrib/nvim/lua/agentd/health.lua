--- `:checkhealth agentd`.

local daemon = require("agentd.daemon")

local M = {}

local PATIENCE_MS = 30000

function M.check()
  vim.health.start("agentd")
  if vim.fn.has("nvim-0.11") == 0 then
    return vim.health.error("Neovim 0.11 or later is needed")
  end
  local ok, findings
  daemon.run(function()
    ok, findings = pcall(daemon.call, "daemon/doctor", { env = daemon.environment() })
  end)
  vim.wait(PATIENCE_MS, function()
    return ok ~= nil
  end)
  if not ok then
    return vim.health.error(findings or "the daemon does not answer; `agentctl daemon logs` may say why")
  end
  vim.health.ok("the daemon answers")
  for _, finding in ipairs(findings) do
    vim.health[finding.ok and "ok" or "error"](finding.check .. ": " .. finding.detail)
  end
end

return M
