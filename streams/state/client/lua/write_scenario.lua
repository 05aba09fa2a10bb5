-- Replaces a scenario's record by compare-and-set, and keeps the latest earlier revisions.
-- A save has a deadline, so that a call that has timed out never takes effect later. Its record stays in
-- `unsent_scenarios` until Kafka or the event archive has it.
-- needs checkpoints
local name, expected, record, deadline = unpack(ARGV, 4, 7)
local MAX_EARLIER_REVISIONS = 20
if name then
  if (call('HGET', K.scenarios, name) or '') ~= expected then return 0 end
  if deadline and get_time_ms() > tonumber(deadline) then return 0 end
  call('HSET', K.scenarios, name, record)
  if deadline then call('HSET', K.unsent_scenarios, record, '') end
  local revisions_key = next_key()
  if expected ~= '' and call('RPUSH', revisions_key, expected) > MAX_EARLIER_REVISIONS then
    call('LPOP', revisions_key)
  end
end
log_write()
advance_checkpoints(ARGV[3])
return 1
