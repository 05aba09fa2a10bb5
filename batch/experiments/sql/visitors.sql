CREATE TABLE money AS
SELECT DISTINCT user_key, session_key, timestamp, item_id, order_id, currency, abs(value) AS amount,
    abs(quantity) AS quantity, if(type = 'purchase' AND value < 0, 'refund', type) AS type
FROM events ANTI JOIN forgotten ON visitor_of(user_key, session_key) = owner
WHERE type IN ('purchase', 'refund', 'return') AND timestamp < getvariable('stop');

-- An anonymous session belongs to the first user who logged in to it.
CREATE TABLE logins AS
WITH anonymous_sessions AS (
    SELECT session_key FROM units WHERE user_key = 0 UNION ALL SELECT session_key FROM money WHERE user_key = 0
), pairs AS (
    SELECT session_key, user_key, began AS timestamp FROM units
    UNION ALL
    SELECT session_key, user_key, timestamp FROM events WHERE timestamp < getvariable('stop')
)
SELECT session_key, min((timestamp, user_key))[2] AS login
FROM pairs SEMI JOIN anonymous_sessions USING (session_key) WHERE user_key != 0 GROUP BY session_key;

CREATE MACRO resolve_visitor(user_key, session_key, login) AS if(user_key = 0, coalesce(login, session_key), user_key);

CREATE TABLE visitors AS
SELECT * FROM (
    SELECT resolve_visitor(user_key, session_key, login) AS visitor, min(arm) AS arm, min(began) AS began,
        sum(lists)::INTEGER AS lists, sum(clicks)::INTEGER AS clicks,
        -- The covariates use the id of the first list, because an arm may affect who logs in later.
        arg_min(visitor_of(user_key, session_key), began) AS first_id,
        min(arm) != max(arm) AS is_in_two_arms,
        -- An anonymous session after the first was assigned independently. So was every user in version 1.
        coalesce(
            arg_max(session_key, began) FILTER (user_key = 0) != arg_min(session_key, began)
                OR (getvariable('experiment') = 0 AND min(user_key) != max(user_key)),
            false
        ) AS is_reassigned
    FROM units LEFT JOIN logins USING (session_key) GROUP BY ALL
) ANTI JOIN forgotten ON visitor = owner;

DROP TABLE units;
