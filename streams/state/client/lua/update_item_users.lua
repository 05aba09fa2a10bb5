-- Applies edits to items' posting lists, and removes the pending user updates up to the fencing token. Returns each
-- item's latest postings, followed by its popularity sketch.
-- needs fencing_token
-- needs item_users
local records, limit, ranks, reply = ARGV[3], tonumber(ARGV[4]), cjson.decode(ARGV[5]), {}
local future_start = tonumber(ARGV[6])
for index = 7, #ARGV, 2 do
  local postings, updates_key = open_postings(next_key(), next_key()), next_key()
  local removals, additions = ARGV[index], ARGV[index + 1]
  local item, token, update_count = struct.unpack('>c8dd', records, 24 * (index - 7) / 2 + 1)
  if update_count > 0 and is_token_valid(item, token) then
    apply_edits(postings, removals, false)
    apply_edits(postings, additions, true)
    if #removals + #additions > 0 then save_postings(postings) end
    call('ZADD', K.floor, string.format('%d', token), item)
    local entry = call('LINDEX', updates_key, 0)
    while entry and struct.unpack('>d', entry) <= token do
      call('LPOP', updates_key)
      entry = call('LINDEX', updates_key, 0)
    end
  end
  local latest_postings, sketch = read_latest_postings(postings, limit, ranks, future_start)
  reply[#reply + 1], reply[#reply + 2] = latest_postings, sketch
end
return reply
