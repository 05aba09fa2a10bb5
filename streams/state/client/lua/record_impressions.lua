-- Stores results for click attribution, and returns how many of each group it stored. A group is the results of one
-- model and arm. At capacity, a result is counted neither as shown nor as clicked, which keeps the rates unbiased.
-- needs channels
local ttl_ms, max_results, max_models, now = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5]), get_time_ms()
local result_count, channels, names = tonumber(ARGV[6]), ARGV[7], parse_channel_names(ARGV[7])
local max_expired_count = math.min(100 + 4 * result_count, 3000)
local expired_requests = call('ZRANGEBYSCORE', K.shown_until, '-inf', now, 'LIMIT', 0, max_expired_count)
if expired_requests[1] then
  call('ZREM', K.shown_until, unpack(expired_requests))
  call('HDEL', K.shown, unpack(expired_requests))
end
local byte, expiry_time = string.byte, string.format('%d', now + ttl_ms)
local free_capacity, totals, stored_counts = max_results - call('HLEN', K.shown), {}, {}
for index = 8, #ARGV, 5 do
  local model, arm, requests, item_counts, items = unpack(ARGV, index, index + 4)
  local model_totals, items_start, stored_count = totals[model] or {lists = 0}, 1, 0
  -- An entry has the click flag, the model, the channel names, the arm, and each item's id and channel digit.
  local entry_prefix = '-' .. model .. '|' .. channels .. arm .. '|'
  for result_index = 1, #item_counts do
    if free_capacity <= 0 then break end
    local request = requests:sub(8 * result_index - 7, 8 * result_index)
    local items_end = items_start + 9 * byte(item_counts, result_index) - 1
    if call('HSETNX', K.shown, request, entry_prefix .. items:sub(items_start, items_end)) == 1 then
      call('ZADD', K.shown_until, expiry_time, request)
      free_capacity, stored_count, totals[model] = free_capacity - 1, stored_count + 1, model_totals
      for offset = items_start + 8, items_end, 9 do
        local digit = byte(items, offset)
        model_totals[digit] = (model_totals[digit] or 0) + 1
      end
    end
    items_start = items_end + 1
  end
  model_totals.lists, stored_counts[#stored_counts + 1] = model_totals.lists + stored_count, stored_count
end
local new_model_count = 0
for model, model_totals in pairs(totals) do
  new_model_count = new_model_count + call('ZADD', K.counted_models, now, model)
  for source, count in pairs(model_totals) do
    call('HINCRBY', K.outcomes, model .. '|' .. (names[source] or source) .. '|shown', count)
  end
end
-- Every training creates a model, so only the most recently served models keep their counts.
if new_model_count > 0 then
  call('ZREMRANGEBYRANK', K.counted_models, 0, -max_models - 1)
  for _, name in ipairs(call('HKEYS', K.outcomes)) do
    local model = name:match('^[^|]*')
    if not call('ZSCORE', K.counted_models, model) then
      -- Counts of format 1 have no time. They are retained while there are fewer than `max_models` models.
      if call('ZCARD', K.counted_models) < max_models then call('ZADD', K.counted_models, 0, model)
      else call('HDEL', K.outcomes, name) end
    end
  end
end
return stored_counts
