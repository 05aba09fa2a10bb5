-- Returns a scenario's record, and the server's time in ms.
return {call('HGET', K.scenarios, ARGV[3]) or '', get_time_ms()}
