"""The stores that can be measured, each behind the same few calls."""
