-- Chat requests for wrk. Arguments: kind, bytes, seed.
local kind, size, seed
local named, sent, requests, talks = 0, 0, {}, {}
local REPEATED, TALKS, TURNS = 16, 256, 32

local function words(bytes)
  local picked = {}
  for i = 1, math.floor(bytes / 6) do
    local word = {}
    for j = 1, 5 do word[j] = math.random(97, 122) end
    picked[i] = string.char(unpack(word))
  end
  return table.concat(picked, " ")
end

-- The backends tell conversations apart by their first 16 bytes.
local function opening()
  named = named + 1
  return string.format("%08x%08x", named, seed)
end

local function post(text)
  local body = '{"model":"stub","max_tokens":2,"messages":[{"role":"user","content":"' .. text .. '"}]}'
  return wrk.format("POST", "/v1/chat/completions", {["Content-Type"] = "application/json"}, body)
end

local function turn(question)
  return '"},{"role":"assistant","content":"Yes."},{"role":"user","content":"' .. question
end

local texts = {}

function init(args)
  kind, size, seed = args[1], tonumber(args[2]), tonumber(args[3])
  math.randomseed(seed)
  if kind == "repeated" then
    for i = 1, REPEATED do requests[i] = post(opening() .. words(size - 90)) end
  elseif kind == "growing" then
    for i = 1, 997 do texts[i] = words(size) end
  else
    -- The two ends of a parser's work: one inline image, and a great many messages.
    texts[1] = words(1000) .. '"},{"role":"user","content":[{"type":"image_url","image_url":{"url":"'
      .. "data:image/png;base64," .. string.rep("QUJD", size / 4) .. '"}}]},{"role":"user","content":"?'
    texts[2] = string.rep(turn(words(932)), size / 1000)
    -- Built once, since each copy of so large a body delays the load.
    for i, text in ipairs(texts) do
      local whole = post(string.rep("#", 16) .. text)
      local first, last = whole:find("#+")
      requests[i] = {whole:sub(1, first - 1), whole:sub(last + 1)}
    end
  end
end

function request()
  sent = sent + 1
  if kind == "repeated" then return requests[sent % REPEATED + 1] end
  if kind == "large" then
    local around = requests[sent % 2 + 1]
    return around[1] .. opening() .. around[2]
  end
  local slot, question = sent % TALKS, texts[math.random(#texts)]
  -- Conversations end at different times, so that the mix of lengths is steady.
  local starts = not talks[slot] or (math.floor(sent / TALKS) + slot) % TURNS == 0
  talks[slot] = starts and opening() .. question or talks[slot] .. turn(question)
  return post(talks[slot])
end

function done(summary)
  local errors = summary.errors
  print(summary.requests, errors.connect + errors.read + errors.write + errors.status + errors.timeout)
end
