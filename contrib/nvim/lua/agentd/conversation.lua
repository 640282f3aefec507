--- One conversation, followed through any restart of the daemon.

local daemon = require("agentd.daemon")

local RECONNECT_PAUSE_MS = 250

--- A question outlives a restart of the editor or the daemon by this long.
local APPROVAL_WAIT_SECS = 10

---@param bytes integer
---@return string
local function random_hex(bytes)
  return vim.text.hexencode(assert(vim.uv.random(bytes))):lower()
end

---@class agentd.Conversation
---@field name string? absent until the first message
---@field model string?
---@field chosen_model string? for the next turn
---@field private started integer? the last turn to start
---@field is_connected boolean
---@field is_closed boolean? no more events come
---@field private target string the name, which is chosen here so that two quick messages make one conversation
---@field questions table[] the `approval_requested` entries that have no answer
---@field private on_event fun(event: table?) gets each entry and delta, and nil for any other change
---@field private seen integer
---@field private submits table<integer, table> our unfinished ones, by turn
---@field private finished table<integer, true>
---@field private connection agentd.Connection?
local Conversation = {}
Conversation.__index = Conversation

---@param name string?
---@param on_event fun(event: table?)
---@return agentd.Conversation
function Conversation.open(name, on_event)
  local self = setmetatable({
    name = name,
    target = name or ("nvim-" .. random_hex(6)),
    on_event = on_event,
    is_connected = true,
    questions = {},
    seen = 0,
    submits = {},
    finished = {},
  }, Conversation)
  if name then
    self:follow()
  end
  return self
end

---@return boolean
function Conversation:is_running()
  return self.started ~= nil and not self.finished[self.started]
end

--- Only stops following: a running turn goes on.
function Conversation:close()
  self.is_closed = true
  return self.connection and self.connection:close()
end

--- Steers the running turn, or else starts one. Returns once the daemon has the text on disk.
---@param text string
function Conversation:send(text)
  if self:is_running() and pcall(daemon.call, "turn/steer", { conversation = self.name, text = text }) then
    return
  end
  local submit = {
    key = random_hex(16),
    target = { named = self.target },
    text = text,
    model = self.chosen_model,
    cwd = vim.fn.getcwd(),
    env = daemon.environment(),
    umask = tonumber(vim.trim(vim.fn.system({ "sh", "-c", "umask" })), 8),
    permits = { wait_secs = APPROVAL_WAIT_SECS },
  }
  local ok, receipt = pcall(daemon.call, "turn/submit", submit)
  if not ok then
    -- The key makes a second try safe.
    receipt = receipt == daemon.LOST and daemon.call("turn/submit", submit) or error(receipt, 0)
  end
  self.chosen_model = nil
  self.submits[receipt.turn] = not self.finished[receipt.turn] and submit or nil
  if not self.name then
    self.name = receipt.conversation
    self:follow()
  end
end

---@private
function Conversation:follow()
  daemon.run(function()
    while not self.is_closed do
      -- An idle editor leaves a stopped daemon stopped.
      local has_work = self:is_running() or next(self.submits) ~= nil
      local _, problem = pcall(daemon.connect, has_work, function(connection)
        self:take_events(connection)
      end)
      if self.is_closed then
        return
      end
      self.is_connected = false
      self.on_event()
      if problem ~= daemon.LOST then
        self.is_closed = true
        error(problem, 0)
      end
      daemon.await(function(done)
        vim.defer_fn(done, RECONNECT_PAUSE_MS)
      end)
    end
  end)
end

---@private
---@param connection agentd.Connection
function Conversation:take_events(connection)
  self.connection = connection
  -- A new daemon needs their variables again.
  for _, submit in ipairs(self.is_connected and {} or vim.tbl_values(self.submits)) do
    connection:call("turn/submit", submit)
  end
  connection:call("conversation/follow", { conversation = self.name, from = self.seen + 1 })
  self.is_connected = true
  self.on_event()
  while true do
    local message = connection:receive()
    if self.is_closed then
      return
    elseif message.method == "closed" then
      error(message.params.message, 0)
    elseif message.method == "entry" then
      self:take_entry(message.params)
    end
    self.on_event(message.params)
  end
end

---@private
---@param entry table
function Conversation:take_entry(entry)
  self.seen = entry.seq
  if entry.type == "turn_started" then
    self.started, self.model = entry.turn, entry.model
  elseif entry.type == "turn_finished" then
    self.submits[entry.turn], self.finished[entry.turn] = nil, true
  elseif entry.type == "approval_requested" then
    table.insert(self.questions, entry)
  end
  local voids_questions = entry.type == "turn_finished" or entry.type == "turn_recovered"
  self.questions = vim.tbl_filter(function(question)
    return question.seq ~= entry.request and not (voids_questions and question.turn == entry.turn)
  end, self.questions)
end

return Conversation
