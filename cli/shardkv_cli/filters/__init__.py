"""The text of `--where`, compiled to a condition.

A value is typed without its type, so `n=10` compiles to a comparison with each of its readings:
the number, the text and the byte. The stored value picks the one that counts.

Text needs no quotes, so nearly any mistake is also a valid filter: `age<abc` compares with text,
and `status=a or b` looks for six characters. Only the rows can tell a mistake from what was meant.
So a filter comes with checks, which a command runs before it prints or changes anything.

- `grammar.lark` and `parsing` give the syntax, and `comparisons` compiles each comparison.
- `readings` reads a value as each type, and `mistakes` knows what is often typed in error.
- `checks` runs the checks, on a range of rows or as part of a write.
"""
