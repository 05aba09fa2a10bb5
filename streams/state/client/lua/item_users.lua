-- An item's posting list has entries of a time (6 bytes) and a visitor id, in ascending order. It is split into chunks,
-- so that an edit rewrites few entries. An index has each chunk's first entry, which is the chunk's id, and its length.
-- One string stores the index and the last chunk, which is all that most items need. The other chunks are in a hash.
local ENTRY_BYTES, INDEX_ENTRY_BYTES = 14, 16
local CHUNK_BYTES = 255 * ENTRY_BYTES  -- a chunk is split at twice this size

-- Returns the offset of the first record, from `low` on, that is not less than the entry at `offset` in `source`.
local function find_lower_bound(records, size, low, source, offset)
  local time, high_id, low_id = struct.unpack('>I6I4I4', source, offset)
  local count = (#records + 1 - low) / size
  local skip = count - 1  -- probe the last record first, since most entries are new
  while count > 0 do
    local record_time, record_high_id, record_low_id = struct.unpack('>I6I4I4', records, low + skip * size)
    if record_time < time
        or (record_time == time
          and (record_high_id < high_id or (record_high_id == high_id and record_low_id < low_id))) then
      low, count = low + (skip + 1) * size, count - skip - 1
    else
      count = skip
    end
    skip = math.floor(count / 2)
  end
  return low
end

-- Returns `chunk` with the entries of `edits` from `offset` up to `stop` added, or else removed.
local function merge_edits(chunk, edits, offset, stop, should_add)
  local parts, copy_offset = {}, 1
  while offset < stop and copy_offset <= #chunk do
    local entry = edits:sub(offset, offset + ENTRY_BYTES - 1)
    local position = find_lower_bound(chunk, ENTRY_BYTES, copy_offset, edits, offset)
    parts[#parts + 1] = chunk:sub(copy_offset, position - 1)
    if should_add then parts[#parts + 1] = entry end
    copy_offset = chunk:sub(position, position + ENTRY_BYTES - 1) == entry and position + ENTRY_BYTES or position
    offset = offset + ENTRY_BYTES
  end
  parts[#parts + 1] = chunk:sub(copy_offset)
  if should_add then parts[#parts + 1] = edits:sub(offset, stop - 1) end  -- these follow all of the chunk's entries
  return table.concat(parts)
end

local function open_postings(key, chunks_key)
  local stored = call('GET', key) or '\0\0\0\0'
  local size = struct.unpack('>I4', stored)
  local index, last_chunk = stored:sub(5, 4 + size), stored:sub(5 + size)
  -- `unsaved` has the chunks that are not in the hash.
  return {
    key = key, chunks_key = chunks_key, index = index,
    unsaved = size > 0 and {[last_chunk:sub(1, ENTRY_BYTES)] = last_chunk} or {}
  }
end

local function get_chunk(postings, chunk_id)
  return postings.unsaved[chunk_id] or call('HGET', postings.chunks_key, chunk_id)
end

local function take_chunk(postings, chunk_id)
  if chunk_id == '' then return '' end
  local chunk = get_chunk(postings, chunk_id)
  if not postings.unsaved[chunk_id] then call('HDEL', postings.chunks_key, chunk_id) end
  postings.unsaved[chunk_id] = nil
  return chunk
end

-- Splits `entries` into chunks, and returns their index entries.
local function put_chunks(postings, entries)
  local index_entries, offset = {}, 1
  while offset <= #entries do
    local chunk = #entries - offset < 2 * CHUNK_BYTES and entries:sub(offset)
      or entries:sub(offset, offset + CHUNK_BYTES - 1)
    postings.unsaved[chunk:sub(1, ENTRY_BYTES)] = chunk
    index_entries[#index_entries + 1], offset =
      chunk:sub(1, ENTRY_BYTES) .. struct.pack('>I2', #chunk / ENTRY_BYTES), offset + #chunk
  end
  return table.concat(index_entries)
end

local function save_postings(postings)
  local index = postings.index
  if index == '' then return call('DEL', postings.key) end
  local last_chunk = take_chunk(postings, index:sub(-INDEX_ENTRY_BYTES, -3))
  for chunk_id, chunk in pairs(postings.unsaved) do call('HSET', postings.chunks_key, chunk_id, chunk) end
  postings.unsaved[last_chunk:sub(1, ENTRY_BYTES)] = last_chunk
  call('SET', postings.key, struct.pack('>I4', #index) .. index .. last_chunk)
end

-- Adds or removes the entries in `edits`, which must be in ascending order.
local function apply_edits(postings, edits, should_add)
  local offset = 1
  while offset <= #edits do
    local index = postings.index
    local position = find_lower_bound(index, INDEX_ENTRY_BYTES, 1, edits, offset)
    if index:sub(position, position + ENTRY_BYTES - 1) ~= edits:sub(offset, offset + ENTRY_BYTES - 1) then
      position = math.max(position - INDEX_ENTRY_BYTES, 1)
    end
    local next_position = position + INDEX_ENTRY_BYTES
    local stop = next_position > #index and #edits + 1
      or find_lower_bound(edits, ENTRY_BYTES, offset, index, next_position)
    local chunk = take_chunk(postings, index:sub(position, position + ENTRY_BYTES - 1))
    local entries = merge_edits(chunk, edits, offset, stop, should_add)
    postings.index = index:sub(1, position - 1) .. put_chunks(postings, entries) .. index:sub(next_position)
    offset = stop
  end
end

-- Returns the number of entries at or after `future_start`, or 0 if the list has no earlier entry.
local function count_future_entries(postings, future_start)
  local index, count, bound = postings.index, 0, struct.pack('>I6I4I4', future_start, 0, 0)
  for position = #index - INDEX_ENTRY_BYTES + 1, 1, -INDEX_ENTRY_BYTES do
    local chunk_id, length = struct.unpack('>c14I2', index, position)
    if struct.unpack('>I6', chunk_id) < future_start then
      local offset = find_lower_bound(get_chunk(postings, chunk_id), ENTRY_BYTES, 1, bound, 1)
      return count + length - (offset - 1) / ENTRY_BYTES
    end
    count = count + length
  end
  return 0
end

-- Returns the `limit` latest entries, and the popularity sketch. `compute_future_start` says what the sketch omits.
local function read_latest_postings(postings, limit, ranks, future_start)
  local index, latest, sketch, count, next_rank = postings.index, '', {}, 0, 1
  local future_count = count_future_entries(postings, future_start)
  for position = #index - INDEX_ENTRY_BYTES + 1, 1, -INDEX_ENTRY_BYTES do
    local chunk_id, length = struct.unpack('>c14I2', index, position)
    local last_rank = count + length - future_count  -- of this chunk's oldest entry
    local chunk = (count < limit or (ranks[next_rank] or math.huge) <= last_rank) and get_chunk(postings, chunk_id)
    if count < limit then latest = chunk:sub(-ENTRY_BYTES * (limit - count)) .. latest end
    while (ranks[next_rank] or math.huge) <= last_rank do
      local time = struct.unpack('>I6', chunk, ENTRY_BYTES * (last_rank - ranks[next_rank]) + 1)
      sketch[next_rank] = struct.pack('>d', time)
      next_rank = next_rank + 1
    end
    count = count + length
  end
  local oldest = count > 0 and struct.unpack('>I6', index) or 0
  return latest, struct.pack('>dd', count - future_count, oldest) .. table.concat(sketch)
end
