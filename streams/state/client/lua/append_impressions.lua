-- Appends packed impressions to those of each visitor who is not erased. A list past its length limit is cut to its
-- latest distinct entries, which are all that a reader uses, so the order and repetition of calls do not matter.
local tombstone, ttl_ms, kept_count, max_bytes = ARGV[3], ARGV[4], tonumber(ARGV[5]), tonumber(ARGV[6])

local function is_later(left, right)
  if left[1] ~= right[1] then return left[1] > right[1] end
  if left[3] ~= right[3] then return left[3] > right[3] end
  return left[2] > right[2]
end

local function keep_latest(packed)
  local entries, is_listed, latest = {}, {}, {}
  for offset = 1, #packed, 16 do
    local entry = packed:sub(offset, offset + 15)
    if not is_listed[entry] then
      local time, item_low, item_high = struct.unpack('<i8I4I4', entry)
      is_listed[entry], entries[#entries + 1] = true, {time, item_low, item_high, entry}
    end
  end
  table.sort(entries, is_later)
  for index = 1, math.min(#entries, kept_count) do latest[index] = entries[index][4] end
  return table.concat(latest)
end

for index = 7, #ARGV do
  local history_key, key = next_key(), next_key()
  if call('GETRANGE', history_key, '0', '7') ~= tombstone then
    local packed = (call('GET', key) or '') .. ARGV[index]
    call('SET', key, #packed > max_bytes and keep_latest(packed) or packed, 'PX', ttl_ms)
  end
end
log_write()
return 0
