--- The conversation that is on show, and what its events do to the editor.

local Conversation = require("agentd.conversation")
local Transcript = require("agentd.transcript")
local format = require("agentd.format")
local window = require("agentd.window")

local M = {}

local FRAME_MS = 30
local CHANGES_FILES = { tool_result = true, files_changed = true, undone = true }

---@type agentd.Conversation?
M.conversation = nil

---@type agentd.Transcript
local transcript
local is_draw_due, is_reload_due = false, false

--- The last question that the user was told of.
---@type table?
local announced

--- A buffer with changes of the user's own is left alone: Neovim warns when it is written.
local function reload_buffers()
  for _, buffer in ipairs(vim.api.nvim_list_bufs()) do
    if vim.api.nvim_buf_is_loaded(buffer) and vim.bo[buffer].buftype == "" and not vim.bo[buffer].modified then
      vim.cmd.checktime({ args = { tostring(buffer) }, mods = { emsg_silent = true } })
    end
  end
end

local function draw()
  is_draw_due = false
  local conversation = M.conversation
  if not conversation then
    return
  end
  window.keep_at_end(transcript.buffer, function()
    transcript:draw(conversation)
  end)
  vim.cmd.redrawstatus({ bang = true })
  if is_reload_due then
    is_reload_due = false
    reload_buffers()
  end
  local question = conversation.questions[1]
  if question and question ~= announced and not window.find("chat") then
    vim.notify(("agentd asks to %s: run :Agentd approve"):format(format.subject(question.subject)), vim.log.levels.WARN)
  end
  announced = question
end

---@param event table?
local function on_event(event)
  if event then
    transcript:take(event)
    is_reload_due = is_reload_due or CHANGES_FILES[event.type] == true
  end
  if event and event.seq then
    vim.api.nvim_exec_autocmds("User", { pattern = "AgentdEntry", data = event, modeline = false })
  end
  if not is_draw_due then
    is_draw_due = true
    vim.defer_fn(draw, FRAME_MS)
  end
end

local function close()
  if M.conversation then
    M.conversation:close()
    M.conversation = nil
  end
end

--- Shows this conversation or, without a name, a new one.
---@param name string?
---@return agentd.Conversation
function M.open(name)
  close()
  transcript = Transcript.new(window.buffer("chat"))
  local group = vim.api.nvim_create_augroup("agentd", {})
  vim.api.nvim_create_autocmd("BufUnload", { group = group, buffer = transcript.buffer, callback = close })
  M.conversation = Conversation.open(name, on_event)
  draw()
  window.show()
  return M.conversation
end

--- Shows the conversation that is open, or else a new one.
---@return agentd.Conversation
function M.show()
  local conversation = M.conversation
  if not conversation or conversation.is_closed then
    return M.open()
  end
  window.show()
  return conversation
end

---@param line integer
---@return integer
function M.fold_level(line)
  return transcript.folded[line] and 1 or 0
end

return M
