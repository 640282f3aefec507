--- Calling the daemon over its socket. Whatever waits does so in a coroutine, which `run` starts.

local M = {}

local PROTOCOL = 1

--- Raised where the daemon has gone away. What it had acknowledged is safe.
M.LOST = "the connection to the daemon was lost; `agentctl daemon logs` may say why"

---@type string?
local socket

---@param thread thread
local function resume(thread, ...)
  local ok, problem = coroutine.resume(thread, ...)
  if not ok then
    vim.notify("agentd: " .. tostring(problem), vim.log.levels.ERROR)
  end
end

--- Starts `task`, and shows the error that it may raise.
---@param task fun()
function M.run(task)
  resume(coroutine.create(task))
end

--- Waits until `start` calls the function that it is given, and returns that call's argument.
---@param start fun(done: fun(result: any))
---@return any
function M.await(start)
  local thread = assert(coroutine.running())
  start(vim.schedule_wrap(function(result)
    resume(thread, result)
  end))
  return coroutine.yield()
end

---@param ... string
---@return vim.SystemCompleted
local function run_agentctl(...)
  local command = { vim.g.agentd_agentctl or "agentctl", ... }
  if vim.fn.executable(command[1]) == 0 then
    error(("cannot run `%s`: install agentd, or set vim.g.agentd_agentctl"):format(command[1]), 0)
  end
  return M.await(function(done)
    vim.system(command, {}, done)
  end)
end

--- Starts the daemon if none runs. `agentctl` knows where the socket is, and checks whose it is.
---@return string socket
local function start()
  local started = run_agentctl("daemon", "start")
  if started.code ~= 0 then
    error(vim.trim(started.stderr), 0)
  end
  local status = run_agentctl("daemon", "status", "--json")
  if status.code ~= 0 then
    error(M.LOST, 0)
  end
  return vim.json.decode(status.stdout).socket
end

--- For the daemon to choose from. JSON cannot hold a variable that is not UTF-8.
---@return table<string, string>
function M.environment()
  local variables = vim.fn.environ()
  for name, value in pairs(variables) do
    variables[name] = pcall(vim.fn.json_encode, { name, value }) and value or nil
  end
  return variables
end

---@class agentd.Connection
---@field private channel integer?
---@field private partial string[] the pieces of a line that has not ended
---@field private lines string[]
---@field private taken integer how many of `lines` were received
---@field private wake fun()?
local Connection = {}
Connection.__index = Connection

---@param path string?
---@return agentd.Connection?
function Connection.open(path)
  local self = setmetatable({ partial = {}, lines = {}, taken = 0 }, Connection)
  local ok, channel = pcall(vim.fn.sockconnect, "pipe", path or "", {
    on_data = function(_, pieces)
      self:on_data(pieces)
    end,
  })
  self.channel = channel
  return ok and channel > 0 and self or nil
end

---@package
---@param pieces string[] a line ends between each two
function Connection:on_data(pieces)
  if #pieces == 1 and pieces[1] == "" then
    return self:close()
  end
  for index, piece in ipairs(pieces) do
    if index > 1 then
      table.insert(self.lines, table.concat(self.partial))
      self.partial = {}
    end
    table.insert(self.partial, piece)
  end
  self:wake_receiver()
end

---@private
function Connection:wake_receiver()
  local wake = self.wake
  self.wake = nil
  return wake and wake()
end

function Connection:close()
  pcall(vim.fn.chanclose, self.channel)
  self.channel = nil
  self:wake_receiver()
end

---@return table message
function Connection:receive()
  while self.taken == #self.lines do
    self.lines, self.taken = {}, 0
    if not self.channel then
      error(M.LOST, 0)
    end
    M.await(function(done)
      self.wake = done
    end)
  end
  self.taken = self.taken + 1
  return vim.json.decode(self.lines[self.taken], { luanil = { object = true } })
end

---@param method string
---@param params table
---@return any result
function Connection:call(method, params)
  local request = { jsonrpc = "2.0", id = 1, method = method, params = next(params) and params or vim.empty_dict() }
  pcall(vim.fn.chansend, self.channel, vim.json.encode(request) .. "\n")
  local response = self:receive()
  if response.error then
    error(response.error.message, 0)
  end
  return response.result
end

--- Calls `use` with a connection, which is closed afterwards.
---@generic T
---@param may_start boolean
---@param use fun(connection: agentd.Connection): T?
---@return T
function M.connect(may_start, use)
  local connection = Connection.open(socket)
  if not connection and (may_start or not socket) then
    socket = start()
    connection = Connection.open(socket)
    if not connection and #socket > 103 then
      error(("%s is too long for a socket: set AGENTD_HOME to a shorter folder"):format(socket), 0)
    end
  end
  if not connection then
    error(M.LOST, 0)
  end
  local ok, result = pcall(function()
    connection:call("hello", { protocol = PROTOCOL, interactive = true })
    return use(connection)
  end)
  connection:close()
  if not ok then
    error(result, 0)
  end
  return result
end

---@param method string
---@param params table
---@return any result
function M.call(method, params)
  return M.connect(true, function(connection)
    return connection:call(method, params)
  end)
end

return M
