-- Replaces items' attributes by compare-and-set, and updates the indexes. A term index stores an item as its popularity
-- bucket (one byte) and its id. Returns the items with a conflict, which must be read again.
local conflicts, new_item_count, index = {}, 0, 3
local function set_or_delete(key, value)
  if value == '' then call('DEL', key) else call('SET', key, value) end
end

while index <= #ARGV do
  local item, metadata, expected, attributes, content, terms, words, date, removed_count, added_count, range_count =
    unpack(ARGV, index, index + 10)
  local attributes_key, metadata_key, content_key, terms_key, row_key =
    next_key(), next_key(), next_key(), next_key(), next_key()
  if (call('GET', attributes_key) or '') == expected then
    local bucket = (call('GETRANGE', terms_key, '0', '0') .. call('GETRANGE', row_key, '0', '0') .. '\0'):sub(1, 1)
    new_item_count = new_item_count + 1 - call('EXISTS', metadata_key)
    set_or_delete(attributes_key, attributes)
    set_or_delete(metadata_key, metadata)
    set_or_delete(content_key, content)
    set_or_delete(terms_key, terms ~= '' and bucket .. terms or '')
    for _ = 1, removed_count do call('ZREM', next_key(), bucket .. item) end
    for _ = 1, added_count do call('ZADD', next_key(), '0', bucket .. item) end
    for range_index = index + 11, index + 10 + range_count do
      if ARGV[range_index] == '' then call('HDEL', next_key(), item)
      else call('HSET', next_key(), item, ARGV[range_index]) end
    end
    for word in words:gmatch('[^ ]+') do call('ZADD', K.words, '0', word) end
    if date == 'deleted' then call('ZREM', K.catalogue, item) else call('ZADD', K.catalogue, '0', item) end
    if date == 'deleted' then
      call('ZREM', K.added, item)
      call('HDEL', K.explored, item)
    elseif date:sub(1, 1) == '=' then  -- its `published` date
      call('ZADD', K.added, date:sub(2), item)
    elseif date ~= '' then
      call('ZADD', K.added, 'LT', date, item)
    end
  else
    conflicts[#conflicts + 1], used_key_count = item, used_key_count + removed_count + added_count + range_count
  end
  index = index + 11 + range_count
end
call('INCRBY', K.items, new_item_count)
log_write()
return table.concat(conflicts)
