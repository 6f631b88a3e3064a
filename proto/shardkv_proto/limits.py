"""The limits that requests are held to, by clients and again by nodes."""

KEY_BYTES_MAX = 400
ROW_BYTES_MAX = 1 << 20
NESTING_MAX = 32

TRANSACTION_WRITES_MAX = 1_000  # Checks included.
TRANSACTION_BYTES_MAX = 4 << 20  # Of its writes as they are sent, and again of the rows they leave.
TRANSACTION_READS_MAX = 10_000  # Keys and scanned intervals.
TRANSACTION_READ_BYTES_MAX = 2 << 20  # Of their positions.
TRANSACTION_TABLES_MAX = 100
TRANSACTION_WAIT_MS_MAX = 10_000  # For other transactions' locks.
# Of its rows as they were and as they become: bytes, and indexed elements.
TRANSACTION_HISTORY_BYTES_MAX = 16 << 20
TRANSACTION_ELEMENTS_MAX = 10_000

# Each costs a node time for every row of a page, during which it does nothing else.
FILTER_CONDITIONS_MAX = 100
ALTERNATIVES_MAX = 2_500  # The values of a filter, which `in` looks up at once.
SCAN_FIELDS_MAX = 1_000

# A write tests and changes one row. These admit whatever fits DynamoDB's 4 KB of text.
CONDITIONS_MAX = 2_500
SEARCHES_MAX = 600  # Those of the conditions that go through a whole text.
ACTIONS_MAX = 10_000  # Of an update.
UPDATE_DEPTH_MAX = 300

EXPRESSION_DEPTH_MAX = 32  # Of a condition.
EXPRESSION_BYTES_MAX = ROW_BYTES_MAX
PATH_STEPS_MAX = NESTING_MAX + 1

INT_MIN = -(1 << 63)
INT_MAX = (1 << 63) - 1

NAME_CHARACTERS_MAX = 64
TABLE_NAME_CHARACTERS_MAX = 255  # And of its indexes and columns.
TAGS_MAX = 50
PROPERTIES_BYTES_MAX = 64_000  # A table's tags and settings.
KEY_COLUMNS_MAX = 16
PARTITIONS_MAX = 10_000
REPLICAS_MAX = 9

# Clients cut batches and nodes cut replies at these sizes; the item that crosses one still goes.
BATCH_ITEMS_MAX = 2_000
BATCH_BYTES_MAX = 2 << 20
REQUEST_BYTES_MAX = 8 << 20
MESSAGE_BYTES_MAX = 32 << 20

# How long nodes remember the outcome of a write, and so how long a retry takes effect once.
OUTCOME_RETENTION_MS = 120_000

# How long a table keeps its old rows.
HISTORY_MS_DEFAULT = 600_000
HISTORY_MS_MIN = 1_000
HISTORY_MS_MAX = 365 * 86_400_000

HOLDS_MAX = 256  # In a cluster.
HOLD_TABLES_MAX = 1_000
HOLD_S_MAX = 300.0  # Between two renewals.

assert ROW_BYTES_MAX < BATCH_BYTES_MAX < REQUEST_BYTES_MAX < MESSAGE_BYTES_MAX
assert TRANSACTION_BYTES_MAX + TRANSACTION_READ_BYTES_MAX < REQUEST_BYTES_MAX
