--- The verbs of `:Agentd`.

local chat = require("agentd.chat")
local daemon = require("agentd.daemon")
local format = require("agentd.format")
local quote = require("agentd.quote")
local window = require("agentd.window")

local M = {}

local ANSWERS = {
  { answer = "no", label = "No" },
  { answer = "once", label = "Yes" },
  { answer = "conversation", label = "Yes, in this conversation" },
  { answer = "always", label = "Always, in this workspace" },
}

--- Ends the verb if the user chooses nothing.
---@generic T
---@param prompt string
---@param items T[]
---@param label fun(item: T): string
---@return T
local function choose(prompt, items, label)
  return daemon.await(function(done)
    vim.ui.select(items, { prompt = prompt, format_item = label }, function(item)
      if item then
        done(item)
      end
    end)
  end)
end

---@return { conversation: string }
local function current()
  return { conversation = chat.conversation and chat.conversation.name or error("no conversation is open", 0) }
end

--- Moves to the message that is being written, after adding `text` to it.
---@param text string?
local function compose(text)
  chat.show()
  vim.api.nvim_set_current_win(assert(window.find("message")))
  if text then
    local is_empty = vim.fn.line("$") == 1 and vim.fn.getline(1) == ""
    vim.api.nvim_buf_set_lines(0, is_empty and 0 or -1, -1, true, vim.split(text .. "\n", "\n"))
    vim.api.nvim_win_set_cursor(0, { vim.fn.line("$"), 0 })
  end
end

--- A message that cannot be sent is kept.
---@param text string
local function send(text)
  local conversation = chat.show()
  local ok, problem = pcall(conversation.send, conversation, text)
  if not ok then
    compose(text)
    error(problem, 0)
  end
end

---@type table<string, fun(argument: string?, command: vim.api.keyset.create_user_command.command_args)>
local VERBS = {}

function VERBS.toggle()
  if window.find("chat") then
    window.hide()
  else
    compose()
  end
end

function VERBS.new()
  chat.open()
  compose()
end

function VERBS.open(name)
  if not name then
    local here, elsewhere = {}, {}
    for _, info in ipairs(daemon.call("conversation/list", {})) do
      table.insert(info.workspace == vim.fn.getcwd() and here or elsewhere, info)
    end
    if #here + #elsewhere == 0 then
      error("there are no conversations yet", 0)
    end
    name = choose("Conversation", vim.list_extend(here, elsewhere), function(info)
      return ("%s  %s  (%s)"):format(info.name, info.title, info.status)
    end).name
  end
  -- The daemon knows it by a part of its name too, and says so if it does not.
  chat.open(daemon.call("conversation/follow", { conversation = name }).conversation)
end

function VERBS.send(text, command)
  local lines = command.range > 0 and quote.lines(command.line1, command.line2) or nil
  if text then
    send(lines and text .. "\n\n" .. lines or text)
  else
    compose(lines)
  end
end

function VERBS.diagnostics(text, command)
  local first, last = unpack(command.range > 0 and { command.line1, command.line2 } or { 1, vim.fn.line("$") })
  send((text or "Fix these problems.") .. "\n\n" .. quote.diagnostics(first, last))
end

function VERBS.submit()
  local buffer = window.buffer("message")
  local text = vim.trim(table.concat(vim.api.nvim_buf_get_lines(buffer, 0, -1, true), "\n"))
  if text ~= "" then
    vim.api.nvim_buf_set_lines(buffer, 0, -1, true, {})
    send(text)
  end
end

function VERBS.approve(answer)
  local target = current()
  local question = chat.conversation.questions[1] or error("nothing waits for an approval", 0)
  answer = answer == "yes" and "once"
    or answer
    or choose(("Allow it to %s?"):format(format.subject(question.subject)), ANSWERS, function(choice)
      return choice.label
    end).answer
  daemon.call("approval/answer", { conversation = target.conversation, request = question.seq, answer = answer })
end

function VERBS.cancel()
  daemon.call("turn/cancel", current())
end

function VERBS.diff()
  local changes = daemon.call("changes/diff", current())
  if not changes.turn then
    error("no turn has changes on record", 0)
  end
  local buffer = vim.api.nvim_create_buf(false, true)
  local diffs = vim.tbl_map(function(file)
    return file.diff
  end, changes.files)
  vim.api.nvim_buf_set_lines(buffer, 0, -1, true, format.plain(table.concat(diffs)).lines)
  vim.bo[buffer].filetype, vim.bo[buffer].bufhidden, vim.bo[buffer].modifiable = "diff", "wipe", false
  vim.keymap.set("n", "q", "<Cmd>close<CR>", { buffer = buffer, nowait = true })
  vim.cmd(("tab sbuffer %d"):format(buffer))
end

function VERBS.undo()
  daemon.call("changes/undo", current())
end

function VERBS.model(model)
  local conversation = chat.show()
  if not model then
    local names = vim.tbl_map(function(info)
      return info.provider .. "/" .. info.name
    end, daemon.call("model/list", { env = daemon.environment() }).models)
    model = #names > 0 and choose("Model", names, tostring) or error("no provider lists a model: name one", 0)
  end
  -- It is set before it is checked, since a message may follow at once.
  conversation.chosen_model = model
  local ok, problem = pcall(daemon.call, "context/window", { model = model })
  conversation.chosen_model = ok and conversation.chosen_model or nil
  vim.cmd.redrawstatus({ bang = true })
  if not ok then
    error(problem, 0)
  end
end

---@param command vim.api.keyset.create_user_command.command_args
function M.command(command)
  local verb, argument = command.args:match("^(%S*)%s*(.*)$")
  verb = verb ~= "" and verb or command.range > 0 and "send" or "toggle"
  daemon.run(function()
    local act = VERBS[verb]
      or error(("there is no verb `%s`: `:Agentd send %s` sends that"):format(verb, command.args), 0)
    act(argument ~= "" and argument or nil, command)
  end)
end

---@param lead string
---@param line string up to the cursor
---@return string[]
function M.complete(lead, line)
  local verb = line:match("Agentd%s+(%S+)%s")
  local words = not verb and vim.tbl_keys(VERBS)
    or vim.tbl_map(function(choice)
      return choice.answer
    end, verb == "approve" and ANSWERS or {})
  table.sort(words)
  return vim.tbl_filter(function(word)
    return vim.startswith(word, lead)
  end, words)
end

--- The conversation, its model and what it is doing, for a status line.
---@return string
function M.status()
  local conversation = chat.conversation
  if not conversation then
    return ""
  end
  local state = not conversation.is_connected and "disconnected"
    or conversation.questions[1] and "needs an approval"
    or conversation:is_running() and "running"
    or "idle"
  local model = conversation.chosen_model or conversation.model or "default model"
  return table.concat({ conversation.name or "new conversation", model, state }, " · ")
end

return M
