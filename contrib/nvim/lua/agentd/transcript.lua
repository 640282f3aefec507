--- The buffer that shows a conversation. Entries are added for good; below them is what is still being written.

local format = require("agentd.format")

local NAMESPACE = vim.api.nvim_create_namespace("agentd")
local LIVE_OUTPUT_BYTES = 2000

---@class agentd.Transcript
---@field buffer integer
---@field folded table<integer, true> by line number
---@field private settled integer the number of lines that entries have filled
---@field private blocks agentd.Block[] of the entries that are not drawn yet
---@field private live string[] the lines below the settled ones
---@field private calls table<string, table> the running ones, by id
---@field private previews table<string, string[]> the deltas of `reasoning_delta`, `text_delta` and each call
local Transcript = {}
Transcript.__index = Transcript

---@param buffer integer
---@return agentd.Transcript
function Transcript.new(buffer)
  return setmetatable(
    { buffer = buffer, folded = {}, settled = 0, blocks = {}, live = {}, calls = {}, previews = {} },
    Transcript
  )
end

---@param event table an entry or a delta
function Transcript:take(event)
  if not event.seq then
    local key = event.call_id or event.type
    self.previews[key] = self.previews[key] or {}
    return table.insert(self.previews[key], event.text)
  end
  vim.list_extend(self.blocks, format.entry(event, self.calls))
  if event.type == "tool_result" then
    self.calls[event.call_id], self.previews[event.call_id] = nil, nil
  elseif event.type == "reply" or event.type == "retry" or event.type == "turn_recovered" then
    self.previews = {}
    for index, part in ipairs(event.parts or {}) do
      if part.type == "call" then
        self.calls[part.id] = vim.tbl_extend("force", part, { index = index })
      end
    end
  end
end

---@private
---@param key string
---@param max_bytes integer?
---@return string
function Transcript:preview(key, max_bytes)
  local text = table.concat(self.previews[key] or {})
  if max_bytes and #text > max_bytes then
    text = text:sub(-max_bytes):gsub("^[\128-\191]+", "")
  end
  self.previews[key] = { text }
  return text
end

---@private
---@param conversation agentd.Conversation
---@return agentd.Block[]
function Transcript:live_blocks(conversation)
  if not conversation:is_running() then
    self.previews = {}
    return {}
  end
  local blocks =
    { format.plain(self:preview("reasoning_delta"), "AgentdReasoning"), format.plain(self:preview("text_delta")) }
  local calls = vim.tbl_values(self.calls)
  table.sort(calls, function(first, second)
    return first.index < second.index
  end)
  for _, call in ipairs(calls) do
    local output = format.plain(self:preview(call.id, LIVE_OUTPUT_BYTES)).lines
    local tail = vim.list_slice(output, math.max(1, #output - format.SHOWN_LINES + 1))
    vim.list_extend(blocks, { format.call(call), format.output(table.concat(tail, "\n")) })
  end
  local question = conversation.questions[1]
  if question then
    local text = format.fenced(("Allow it to %s?"):format(format.subject(question.subject)), "")
    table.insert(blocks, format.plain(text .. "\nAnswer with ga, or :Agentd approve", "AgentdQuestion"))
  end
  return blocks
end

--- Rewrites only the lines that differ, so that a long answer costs what is new in it.
---@param conversation agentd.Conversation
function Transcript:draw(conversation)
  local start, lines, marks = self.settled, {}, {}
  ---@param blocks agentd.Block[]
  local function add(blocks)
    for _, block in ipairs(blocks) do
      if #block.lines > 0 then
        if not block.is_attached and start + #lines > 0 then
          table.insert(lines, "")
        end
        local first = start + #lines
        vim.list_extend(lines, block.lines)
        table.insert(marks, block.highlight and { first, start + #lines, block.highlight })
        for line = first + 2, first + 1 + (block.folded or 0) do
          self.folded[line] = true
        end
      end
    end
  end
  add(self.blocks)
  self.blocks, self.settled = {}, start + #lines
  add(self:live_blocks(conversation))

  local same = 0
  while same < #lines and lines[same + 1] == self.live[same + 1] and not self.folded[start + same + 1] do
    same = same + 1
  end
  self.live = vim.list_slice(lines, self.settled - start + 1)
  vim.api.nvim_buf_clear_namespace(self.buffer, NAMESPACE, start, -1)
  vim.bo[self.buffer].modifiable = true
  vim.api.nvim_buf_set_lines(self.buffer, start + same, -1, false, vim.list_slice(lines, same + 1))
  vim.bo[self.buffer].modifiable = false
  for _, mark in ipairs(marks) do
    local last = mark[2] - 1
    local range = { end_row = last, end_col = #lines[last - start + 1], hl_group = mark[3] }
    vim.api.nvim_buf_set_extmark(self.buffer, NAMESPACE, mark[1], 0, range)
  end
end

return Transcript
