-- One row for each visitor in the comparison.
WITH sales AS (
    SELECT visitor, count(*) AS orders, sum(revenue) FILTER (currency = $currency) AS revenue FROM orders GROUP BY ALL
), prior_activity AS (
    SELECT visitor_of(user_key, session_key) AS first_id,
        count(request_id) FILTER (NOT list_contains($non_interest_types, type))::INTEGER AS prior_clicks,
        count(*)::INTEGER AS prior_events,
        count(*) FILTER (type = 'purchase')::INTEGER AS prior_purchases,
        sum(value) FILTER (type = 'purchase' AND coalesce(currency, '') = $currency) AS prior_revenue
    FROM events WHERE timestamp >= $prior_start AND timestamp < $prior_stop GROUP BY ALL
), prior_exposure AS (
    SELECT visitor_of(user_key, session_key) AS first_id, count(*) AS prior_lists
    FROM lists WHERE timestamp >= $prior_start AND timestamp < $prior_stop GROUP BY ALL
)
SELECT arm, coalesce(COLUMNS('^(lists|clicks|orders|revenue|prior_.*)$'), 0)::DOUBLE
FROM compared_visitors LEFT JOIN sales USING (visitor)
    LEFT JOIN prior_activity USING (first_id) LEFT JOIN prior_exposure USING (first_id);
