--- What the user is looking at, as text for a message.

local format = require("agentd.format")

local M = {}

---@return string
local function file_name()
  local name = vim.fn.expand("%:.")
  return name ~= "" and name or "an unsaved buffer"
end

---@param first integer
---@param last integer
---@return string
function M.lines(first, last)
  local text = table.concat(vim.api.nvim_buf_get_lines(0, first - 1, last, true), "\n")
  return ("%s:%d-%d\n"):format(file_name(), first, last) .. format.fenced(text, vim.bo.filetype)
end

---@param first integer
---@param last integer
---@return string
function M.diagnostics(first, last)
  local lines = {}
  for _, found in ipairs(vim.diagnostic.get(0)) do
    if found.lnum < last and found.end_lnum + 1 >= first then
      local severity = vim.diagnostic.severity[found.severity]:lower()
      table.insert(
        lines,
        ("%s:%d:%d: %s: %s"):format(file_name(), found.lnum + 1, found.col + 1, severity, found.message)
      )
    end
  end
  if #lines == 0 then
    error("there are no diagnostics here", 0)
  end
  return format.fenced(table.concat(lines, "\n"), "")
end

return M
