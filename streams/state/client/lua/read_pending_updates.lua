-- Returns each item's oldest pending user updates, up to its fencing token and within a total of ARGV[4] bytes. Also
-- returns the version that each item's updates reach, which is 0 if the byte limit allowed none.
local tokens, remaining_bytes = ARGV[3], tonumber(ARGV[4])
local PAGE_SIZE = 100
local updates, reached_versions = {}, {}
for index = 1, #tokens / 8 do
  local key, token = next_key(), struct.unpack('>d', tokens, 8 * index - 7)
  local item_updates, page, last_version = {}, {}, 0
  while true do
    if #item_updates % PAGE_SIZE == 0 then
      page = call('LRANGE', key, #item_updates, #item_updates + (remaining_bytes > 0 and PAGE_SIZE - 1 or 0))
    end
    local entry = page[#item_updates % PAGE_SIZE + 1]
    local version = entry and struct.unpack('>d', entry)
    if not entry or version > token then last_version = token break end
    if remaining_bytes <= 0 then break end
    item_updates[#item_updates + 1], remaining_bytes, last_version = entry:sub(9), remaining_bytes - #entry, version
  end
  updates[index], reached_versions[index] = table.concat(item_updates), struct.pack('>d', last_version)
end
return {updates, table.concat(reached_versions)}
