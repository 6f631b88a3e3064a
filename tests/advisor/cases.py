"""Made-up rows, in arrival order. `python -m tests.advisor.cases ROWS FILE` writes many posts."""

import csv
import sys
from datetime import UTC, datetime, timedelta
from itertools import accumulate, count, islice
from random import Random

START = datetime(2024, 1, 1, tzinfo=UTC)
ROWS = 4000


def moment(seconds):
    return START + timedelta(seconds=seconds)


def popular(random, size, prefix):
    """Draws from a long tail, where the most popular has a few percent."""
    names = [f"{prefix}{n}" for n in range(size)]
    weights = list(accumulate((n + 1) ** -0.7 for n in range(size)))
    return lambda: random.choices(names, cum_weights=weights)[0]


def readings(rows=ROWS):
    random = Random(1)
    for n in range(rows):
        yield {"sensor": f"s{n % 40}", "at": moment(n // 40), "value": random.gauss(20, 3)}


def posts(rows=ROWS):
    random = Random(2)
    user = popular(random, max(rows // 10, 10), "u")
    for n in range(rows):
        text = "words " * random.randrange(1, 12)
        yield {"id": n, "user": user(), "at": moment(n), "text": text.strip()}


def catalogue(rows=ROWS):
    random = Random(3)
    for _ in range(rows):
        yield {
            "id": f"{random.getrandbits(48):x}z",
            "category": f"c{random.randrange(20)}",
            "colour": random.choice(["red", "green", "blue", "black"]),
            "price": round(random.lognormvariate(3, 1), 2),
        }


def uneven_readings(rows=ROWS):
    """Sensors report at their own pace, a little late, and some readings are lost."""
    random = Random(6)
    paces = {f"plant{n % 3}-{n:02}": random.choice([10, 10, 20, 30]) for n in range(60)}

    def arrivals():
        for second in count():
            for number, (sensor, pace) in enumerate(paces.items()):
                if second % pace == number % pace and random.random() > 0.03:
                    at = moment(second - random.randrange(3))
                    yield {"sensor": sensor, "at": at, "celsius": round(random.gauss(20, 3), 1)}

    return islice(arrivals(), rows)


def feed(rows=ROWS):
    """A celebrity's account has a fifth of the posts."""
    random = Random(7)
    user = popular(random, max(rows // 5, 10), "u")
    for n in range(rows):
        yield {
            "id": f"p{random.getrandbits(48):x}",
            "user": "celebrity" if random.random() < 0.2 else user(),
            "at": moment(n),
            "likes": int(random.paretovariate(1)),
        }


def shop(rows=ROWS):
    random = Random(8)
    brand = popular(random, 300, "brand")
    for row in catalogue(rows):
        yield {
            "sku": row["id"],
            "category": row["category"],
            "brand": brand(),
            "price": row["price"],
            "stock": random.randrange(50),
            "attrs": {"colour": row["colour"]},
            "tags": random.sample(["new", "sale", "eco", "gift"], random.randrange(3)),
        }


def order_lines(rows=ROWS):
    random = Random(9)
    for n in range(rows):
        yield {"order": f"o{n // 4 * 7919 % 10007}", "id": f"l{random.getrandbits(48):x}"}


def files(rows=ROWS):
    random = Random(4)
    owner = popular(random, 400, "o")
    for _ in range(rows):
        yield {
            "id": f"{random.getrandbits(64):x}z",
            "owner": owner(),
            "size": random.randrange(999),
        }


def tenants(rows=ROWS):
    random = Random(5)
    for n in range(rows):
        tenant = "big co" if random.random() < 0.4 else f"t{random.randrange(200)}"
        yield {"tenant": tenant, "at": moment(n), "action": random.choice(["put", "get"])}


def write_csv(path, rows):
    with open(path, "w", newline="") as file:  # noqa: PTH123
        writer = csv.writer(file)
        for number, row in enumerate(rows):
            if not number:
                writer.writerow(row)
            writer.writerow(v.isoformat() if isinstance(v, datetime) else v for v in row.values())
    return path


if __name__ == "__main__":
    write_csv(sys.argv[2], posts(int(sys.argv[1])))
