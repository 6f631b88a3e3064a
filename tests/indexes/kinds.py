KINDS = {
    "local": {"scope": "local"},
    "range": {"scope": "global"},
    "hash": {"scope": "global", "by": "hash"},
    "async": {"scope": "global", "asynchronous": True},
}


def ids(table, index, **options):
    return [row["id"] for row in table.query(index, wait=True, **options)]


def pages(table, index, **options):
    found, cursor = [], None
    while True:
        page = table.query_page(index, cursor=cursor, wait=not cursor, **options)
        found.append(page.rows)
        if (cursor := page.cursor) is None:
            return found
