"""What a router serves at --http: a page, the commands that it posts, and metrics.

**The model.** The dashboard is one more client of `admin`. `page/` is static files, with no build
step. It posts the same JSON commands as the command line sends, and draws the answers. `site` has
the routes, and `metrics` gives Prometheus the figures of `shardkv status`.

**An example.** An operator approves a plan.

    GET /        the page, which needs no token since it holds nothing of the cluster
    POST /api    {"type": "GetStatus"}, every 2 s: plan 1 is proposed
    POST /api    {"type": "SteerPlan", "plan": 1, "action": "approve"}, which needs an admin token

**Invariants.**

- A command needs the same role here as on the client port.
- The page shows names and keys as text, and loads nothing from elsewhere.
- No metric's label holds a table, a partition or a key, so the series do not grow with the data.

**Left out.** There are no accounts or sessions, and no way to read or write a row.
"""
