-- A unit is the lists that one (user, session) pair got in one arm. A redelivered list counts once.
CREATE TABLE units AS
WITH once AS (
    SELECT user_key, session_key, arm, timestamp, request_key FROM served ANTI JOIN repeated USING (request_key)
    UNION ALL
    -- If several visitors have one request_id, its clicks go to one of them.
    SELECT user_key, session_key, arm, min(timestamp),
        if(row_number() OVER (PARTITION BY request_key ORDER BY user_key, session_key, arm) = 1, request_key, NULL)
    FROM served SEMI JOIN repeated USING (request_key) GROUP BY request_key, user_key, session_key, arm
), click_counts AS (
    SELECT request_key, count(*)::INTEGER AS clicks FROM (SELECT DISTINCT * FROM clicked) GROUP BY ALL
)
SELECT user_key, session_key, arm, min(timestamp) AS began, count(*)::INTEGER AS lists,
    coalesce(sum(clicks), 0)::INTEGER AS clicks
FROM once LEFT JOIN click_counts USING (request_key) GROUP BY user_key, session_key, arm;
