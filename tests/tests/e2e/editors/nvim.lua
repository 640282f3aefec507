-- Uses the plugin as a person would. Every entry that it gets is printed on stdout.

local notifications, choice = {}, nil

vim.notify = function(text)
  table.insert(notifications, text)
end

vim.ui.select = function(items, options, on_choice)
  on_choice(vim.iter(items):find(function(item)
    return options.format_item(item):find(choice, 1, true)
  end))
end

vim.api.nvim_create_autocmd("User", {
  pattern = "AgentdEntry",
  callback = function(event)
    io.stdout:write(vim.json.encode(event.data), "\n")
  end,
})

local function text_of(name)
  return table.concat(vim.fn.getbufline(vim.fn.bufnr(name), 1, "$"), "\n")
end

local function chat()
  return text_of("agentd://chat")
end

local function status()
  return require("agentd").status()
end

local function notified()
  return table.concat(notifications, "\n")
end

local function wait_for(read, part)
  local is_there = vim.wait(30000, function()
    return read():find(part, 1, true) ~= nil
  end, 10)
  assert(is_there, ("%q is not in:\n%s\n%s"):format(part, read(), notified()))
end

local function press(keys)
  vim.api.nvim_feedkeys(vim.keycode(keys), "mtx", false)
end

local function agentctl(...)
  return vim.system({ "agentctl", ... }):wait()
end

local function health()
  vim.cmd("checkhealth agentd")
  return function()
    return text_of("%")
  end
end

local scenarios = {}

function scenarios.work()
  vim.env.IN_LATIN_1 = "caf\233"
  vim.cmd.edit("a.py")
  press('jVj:Agentd send Use a "digit" | here<CR>')
  wait_for(chat, "Allow it to run outside the sandbox: touch ~/ran?")
  wait_for(status, "mock/m · needs an approval")
  wait_for(function()
    return text_of("a.py")
  end, "one\n2\nthree")
  wait_for(chat, "-two\n+2")
  wait_for(chat, "30\n\27[31m%{x}")
  vim.api.nvim_win_call(vim.fn.bufwinid("agentd://chat"), function()
    local first = vim.fn.search("^1$", "nw")
    assert(vim.fn.foldclosedend(first) == first + 22, "all but the last lines of the output are folded")
  end)

  choice = "Yes"
  vim.cmd("Agentd approve")
  wait_for(chat, "All **done**, 語.\n\nChanged a.py")
  assert(not chat():find("Allow it to"))

  local problem = { lnum = 0, col = 2, message = "no such name" }
  vim.diagnostic.set(vim.api.nvim_create_namespace("test"), 0, { problem })
  wait_for(status, "idle")
  vim.cmd("Agentd diagnostics")
  wait_for(chat, "no such name\n```\n\n## Agent\n\nAll **done**")
  wait_for(status, "idle")

  vim.cmd("Agentd diff")
  wait_for(function()
    return vim.bo.filetype .. text_of("%")
  end, "diffdiff --git a/a.py b/a.py")
  press("q")
  vim.cmd("Agentd undo")
  wait_for(function()
    return text_of("a.py")
  end, "one\ntwo\nthree")
  assert(notified() == "", notified())
  wait_for(health(), "OK the daemon answers")
end

function scenarios.restarts()
  choice = "From a script"
  vim.cmd("Agentd open")
  wait_for(chat, "Heard: From a script")

  vim.cmd("Agentd send")
  press("iWait<Esc><CR>")
  wait_for(chat, "waiting")
  press("iFaster<C-s><Esc>")
  wait_for(chat, "For its next step: Faster")
  vim.uv.kill(vim.json.decode(agentctl("daemon", "status", "--json").stdout).pid, "sigkill")
  wait_for(chat, "Heard: Faster")
  wait_for(status, "idle")

  agentctl("daemon", "stop")
  wait_for(status, "disconnected")
  vim.wait(400)
  assert(agentctl("daemon", "status").code == 1, "an idle editor starts no daemon")
  agentctl("send", "-c", "old", "While away")
  wait_for(chat, "Heard: While away")

  vim.cmd("Agentd model mock/other")
  press("iWait<Esc><CR>")
  wait_for(status, "old · mock/other · running")
  vim.cmd("Agentd cancel")
  wait_for(status, "idle")
  wait_for(chat, "cancelled")
  assert(notified() == "", notified())
  vim.cmd("Agentd model typo")
  wait_for(notified, "PROVIDER/MODEL")
  wait_for(status, "old · mock/other · idle")
end

function scenarios.problems()
  vim.g.agentd_agentctl = "no-such-program"
  wait_for(health(), "ERROR cannot run `no-such-program`")
  vim.cmd.enew()
  vim.g.agentd_agentctl = nil
  vim.cmd("Agentd send Precious words")
  wait_for(notified, "agentctl login")
  assert(text_of("agentd://message") == "Precious words\n")
  for command, problem in pairs({
    ["open absent"] = "there is no conversation `absent`",
    ["cancel"] = "no conversation is open",
    ["hello there"] = "`:Agentd send hello there` sends that",
  }) do
    vim.cmd("Agentd " .. command)
    wait_for(notified, problem)
  end
  assert(vim.deep_equal(vim.fn.getcompletion("Agentd approve a", "cmdline"), { "always" }))

  vim.cmd("bwipeout! agentd://chat")
  vim.cmd("Agentd")
  wait_for(status, "new conversation")
end

function scenarios.watch()
  vim.cmd("Agentd open shared")
  wait_for(chat, "Looking.")
  io.stderr:write("has the first words\n")
  wait_for(chat, "Allow it to")
  io.stderr:write("has the question\n")
  wait_for(status, "idle")
  wait_for(chat, "$ echo found\n```\nfound\n```\n\n$ echo outside\n```\noutside\n```\n\nAll done.")
end

io.stdout:setvbuf("line")
scenarios[arg[1]]()
