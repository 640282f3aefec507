--- Entries as Markdown.

local M = {}

--- Of a command's output. The lines before them are folded.
M.SHOWN_LINES = 8

---@class agentd.Block
---@field lines string[]
---@field highlight string?
---@field is_attached boolean? no blank line comes before it
---@field folded integer? this many lines, after the first, are folded

---@param text string
---@return string[]
local function lines_of(text)
  local lines = vim.split(text:gsub("\r\n", "\n"), "\n", { plain = true, trimempty = true })
  return lines
end

---@param text string
---@param highlight string?
---@return agentd.Block
function M.plain(text, highlight)
  return { lines = lines_of(text), highlight = highlight }
end

--- A code block that nothing in `text` can end.
---@param text string
---@param language string
---@return string
function M.fenced(text, language)
  local fence = "```"
  for run in text:gmatch("```+") do
    fence = #run >= #fence and run .. "`" or fence
  end
  return ("%s%s\n"):format(fence, language) .. text:gsub("\n$", "") .. "\n" .. fence
end

---@param text string
---@return agentd.Block
function M.output(text)
  local lines = text == "" and {} or lines_of(M.fenced(text, ""))
  return { lines = lines, highlight = "AgentdOutput", is_attached = true, folded = #lines - 2 - M.SHOWN_LINES }
end

---@param subject table
---@return string
function M.subject(subject)
  local phrases = {
    host = "connect to ",
    git = "write to the git repository",
    outside_sandbox = "run outside the sandbox: ",
    tool = ("call a tool of the MCP server %s: "):format(subject.server),
  }
  -- On one line, so that no part of a command can be scrolled out of sight.
  local detail = (subject.host or subject.command or subject.tool or ""):gsub("\n", "\\n")
  return (phrases[subject.kind] or subject.kind .. " ") .. detail
end

---@param call table
---@return string
local function describe(call)
  local ok, arguments = pcall(vim.json.decode, call.arguments)
  if ok and call.name == "shell" and type(arguments) == "table" and type(arguments.command) == "string" then
    return "$ " .. arguments.command
  end
  -- The diff and the plan say more than the arguments.
  return vim.list_contains({ "edit", "write", "plan" }, call.name) and call.name or call.name .. " " .. call.arguments
end

---@param text string
---@return agentd.Block[]
local function remark(text)
  return { M.plain(text, "AgentdRemark") }
end

---@param heading string
---@param text string?
---@return agentd.Block[]
local function message(heading, text)
  return { M.plain("## " .. heading, "AgentdUser"), M.plain(text or "(resumed)"), M.plain("## Agent", "AgentdAgent") }
end

local MARKS = { pending = " ", in_progress = ">", completed = "x" }

---@type table<string, fun(entry: table, calls: table<string, table>): agentd.Block[]>
local FORMATS = {
  turn_started = function(entry)
    return message("You", entry.text)
  end,
  steered = function(entry)
    return message("You, meanwhile", entry.text)
  end,
  reply = function(entry)
    local blocks = {}
    for _, part in ipairs(entry.parts) do
      table.insert(blocks, M.plain(part.text or "", part.type == "reasoning" and "AgentdReasoning" or nil))
    end
    return blocks
  end,
  tool_result = function(entry, calls)
    local shown = M.output(entry.output)
    if entry.diff then
      shown = { lines = lines_of(M.fenced(entry.diff, "diff")), is_attached = true }
    elseif entry.plan then
      local steps = vim.tbl_map(function(step)
        return ("- [%s] %s"):format(MARKS[step.status] or " ", step.text)
      end, entry.plan)
      shown = { lines = lines_of(table.concat(steps, "\n")), is_attached = true }
    end
    local exit = (entry.exit_code or 0) ~= 0 and "exit code " .. entry.exit_code .. "\n" or ""
    local ending = { lines = lines_of(exit .. (entry.note or "")), highlight = "AgentdWarning", is_attached = true }
    return { M.call(calls[entry.call_id] or { name = entry.name, arguments = "" }), shown, ending }
  end,
  turn_finished = function(entry)
    local blocks = vim.tbl_map(function(file)
      return M.plain("Saved " .. file.path, "AgentdRemark")
    end, entry.files or {})
    table.insert(blocks, M.plain(entry.status == "completed" and "" or entry.error or entry.status, "AgentdWarning"))
    return blocks
  end,
  denied = function(entry)
    return { M.plain("Denied: " .. M.subject(entry), "AgentdWarning") }
  end,
  turn_queued = function(entry)
    return remark("Queued: " .. (entry.text or "(resumed)"))
  end,
  steer_queued = function(entry)
    return remark("For its next step: " .. entry.text)
  end,
  notice = function(entry)
    return remark(entry.text)
  end,
  retry = function(entry)
    return remark(entry.reason .. "; trying again")
  end,
  parked = function(entry)
    return remark("Waiting: " .. entry.reason)
  end,
  turn_recovered = function()
    return remark("The daemon restarted, and the turn goes on")
  end,
  compaction = function()
    return remark("Compacted")
  end,
  files_changed = function(entry)
    return remark(
      ("Changed %s (gd shows how)"):format(
        entry.count > 5 and entry.count .. " files" or table.concat(entry.paths, ", ")
      )
    )
  end,
  undone = function(entry)
    return remark(("Undid the changes of turn %d"):format(entry.undone_turn))
  end,
}

---@param call table
---@return agentd.Block
function M.call(call)
  return M.plain(describe(call), "AgentdCall")
end

--- A call is shown with its result, since several may run side by side.
---@param entry table
---@param calls table<string, table> the running ones, by id
---@return agentd.Block[]
function M.entry(entry, calls)
  return FORMATS[entry.type] and FORMATS[entry.type](entry, calls) or {}
end

return M
