--- The chat's two windows: the transcript, and the message that is being written below it.

local M = {}

local HIGHLIGHTS = {
  AgentdUser = "Title",
  AgentdAgent = "Title",
  AgentdCall = "Function",
  AgentdOutput = "Comment",
  AgentdReasoning = "Comment",
  AgentdRemark = "DiagnosticInfo",
  AgentdWarning = "DiagnosticWarn",
  AgentdQuestion = "Question",
}

for name, link in pairs(HIGHLIGHTS) do
  vim.api.nvim_set_hl(0, name, { link = link, default = true })
end

--- The buffer `agentd://NAME`, which is made if the user has deleted it.
---@param name "chat"|"message"
---@return integer
function M.buffer(name)
  local buffer = vim.fn.bufadd("agentd://" .. name)
  if vim.api.nvim_buf_is_loaded(buffer) then
    return buffer
  end
  local options = vim.bo[buffer]
  options.buftype, options.bufhidden, options.swapfile, options.modeline = "nofile", "hide", false, false
  vim.fn.bufload(buffer)
  options.filetype = "markdown"
  local keys = { ga = "approve", gd = "diff", ["<C-c>"] = "cancel", q = "toggle" }
  if name == "chat" then
    options.modifiable, options.undolevels = false, -1
  else
    keys["<CR>"] = "submit"
    vim.keymap.set("i", "<C-s>", "<Cmd>Agentd submit<CR>", { buffer = buffer })
  end
  for key, verb in pairs(keys) do
    vim.keymap.set("n", key, ("<Cmd>Agentd %s<CR>"):format(verb), { buffer = buffer, nowait = true })
  end
  return buffer
end

---@param name "chat"|"message"
---@return integer? window in this tab
function M.find(name)
  local window = vim.fn.bufwinid(M.buffer(name))
  return window ~= -1 and window or nil
end

---@param name "chat"|"message"
---@param config vim.api.keyset.win_config
---@param options table<string, any>
---@return integer window
local function open(name, config, options)
  local window = vim.api.nvim_open_win(M.buffer(name), false, config)
  -- Concealing could hide a part of a command that is to be approved.
  local shared = {
    number = false,
    relativenumber = false,
    signcolumn = "no",
    wrap = true,
    linebreak = true,
    spell = false,
    conceallevel = 0,
    winfixbuf = true,
  }
  for option, value in pairs(vim.tbl_extend("error", shared, options)) do
    vim.wo[window][0][option] = value
  end
  return window
end

function M.show()
  local chat = M.find("chat")
  if not chat then
    chat = open("chat", { split = "right", win = -1, width = math.floor(vim.o.columns * 0.45) }, {
      foldmethod = "expr",
      foldexpr = "v:lua.require'agentd.chat'.fold_level(v:lnum)",
      foldtext = "'… ' .. (v:foldend - v:foldstart + 1) .. ' more lines (zo)'",
      foldlevel = 0,
      fillchars = "fold: ,eob: ",
      winbar = "%{v:lua.require'agentd'.status()}",
    })
    vim.api.nvim_win_set_cursor(chat, { vim.api.nvim_buf_line_count(M.buffer("chat")), 0 })
  end
  if not M.find("message") then
    open("message", { split = "below", win = chat, height = 5 }, {
      winfixheight = true,
      fillchars = "eob: ",
      winbar = "%#Comment#<CR> send  <C-c> cancel  ga approve  gd diff  q close%<",
    })
  end
end

function M.hide()
  for _, name in ipairs({ "message", "chat" }) do
    local window = M.find(name)
    if window then
      vim.api.nvim_win_hide(window)
    end
  end
end

--- Calls `change`, and keeps at the end those windows whose cursor was there.
---@param buffer integer
---@param change fun()
function M.keep_at_end(buffer, change)
  local following = vim.tbl_filter(function(window)
    return vim.api.nvim_win_get_cursor(window)[1] == vim.api.nvim_buf_line_count(buffer)
  end, vim.fn.win_findbuf(buffer))
  change()
  for _, window in ipairs(following) do
    vim.api.nvim_win_set_cursor(window, { vim.api.nvim_buf_line_count(buffer), 0 })
  end
end

return M
