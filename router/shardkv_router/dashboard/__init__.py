"""What a router serves at --http: a page, the commands that it posts, and metrics.

**The model.** The dashboard is one more client of `admin`. `page/` is static files, with no build
step. It posts the same JSON commands as the command line sends, and draws the answers. `site` has
the routes, and `metrics` gives Prometheus the figures of `shardkv status`.

`page/main.js` says what is asked and which panel draws it. Each panel is a module of its own, and
`contact`, `polling`, `steering` and `notice` hold what the page does rather than what it shows.

**An example.** An operator approves a plan.

    GET /        the page, which needs no token since it holds nothing of the cluster
    POST /api    {"type": "GetStatus"}, every 2 s: plan 1 is proposed
    POST /api    {"type": "SteerPlan", "plan": 1, "action": "approve"}, which needs an admin token

**Invariants.**

- A command needs the same role here as on the client port.
- Verdicts, warnings and advice are the router's words, which the command line shows too.
- The page shows names and keys as text, and loads nothing from elsewhere.
- No metric's label holds a table, a partition or a key, so the series do not grow with the data.

**Left out.** There are no accounts or sessions, and no way to read or write a row.
"""
