CREATE TABLE lines AS
SELECT row_number() OVER () AS line, *, resolve_visitor(user_key, session_key, login) AS visitor
FROM money LEFT JOIN logins USING (session_key)
-- A confirmation page that is loaded again repeats its order's lines at a later time.
QUALIFY type != 'purchase' OR order_id IS NULL
    OR row_number() OVER (PARTITION BY type, order_id, item_id, amount, visitor ORDER BY timestamp) = 1;

-- Purchases before a visitor's first list are included, so that their refunds match them and no later purchase.
CREATE TABLE purchases AS
WITH gaps AS (
    SELECT lines.*, coalesce(timestamp >= began, false) AS is_counted, coalesce(currency, '') AS currency_code,
        timestamp - lag(timestamp) OVER (
            PARTITION BY visitor, is_counted, currency, order_id, if(order_id IS NULL, session_key, 0)
            ORDER BY timestamp, line
        ) AS gap
    FROM lines LEFT JOIN visitors USING (visitor) WHERE type = 'purchase'
)
-- An order is identified by its first line.
SELECT *, last_value(if(gap IS NULL OR (order_id IS NULL AND gap > getvariable('order_gap')), line, NULL) IGNORE NULLS)
    OVER (
        PARTITION BY visitor, is_counted, currency, order_id, if(order_id IS NULL, session_key, 0)
        ORDER BY timestamp, line
    ) AS first_line
FROM gaps;

CREATE TABLE orders AS
WITH refunds AS (
    FROM lines WHERE type != 'purchase'
), candidates AS (
    SELECT refund, purchase FROM refunds refund JOIN purchases purchase USING (order_id)
    UNION ALL
    SELECT refund, purchase FROM refunds refund JOIN purchases purchase USING (visitor, item_id)
    WHERE (refund.order_id IS NULL OR purchase.order_id IS NULL) AND purchase.timestamp <= refund.timestamp
), matches AS (
    SELECT DISTINCT ON (refund.line) purchase.first_line, refund.item_id, refund.type,
        coalesce(refund.amount, purchase.amount * coalesce(refund.quantity / nullif(purchase.quantity, 0), 1)) AS amount
    FROM candidates WHERE coalesce(refund.currency = purchase.currency, true)
    ORDER BY refund.line, refund.order_id = purchase.order_id DESC, refund.visitor = purchase.visitor DESC,
        refund.item_id = purchase.item_id DESC, coalesce(refund.amount = purchase.amount, false) DESC,
        purchase.timestamp DESC
), refunded_items AS (
    -- A `return` and a `refund` of one item describe the same money.
    SELECT first_line, greatest(sum(amount) FILTER (type = 'return'), sum(amount) FILTER (type = 'refund')) AS amount
    FROM matches GROUP BY first_line, item_id
), totals AS (
    SELECT first_line, visitor, currency_code AS currency, coalesce(sum(amount), 0) AS amount
    FROM purchases WHERE is_counted GROUP BY ALL
)
SELECT visitor, currency, greatest(amount - coalesce(refunded_amount, 0), 0) AS revenue
FROM totals LEFT JOIN (SELECT first_line, sum(amount) AS refunded_amount FROM refunded_items GROUP BY ALL)
USING (first_line);
