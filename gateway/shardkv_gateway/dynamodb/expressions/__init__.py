"""DynamoDB's expressions, compiled to the tree that nodes evaluate.

`syntax` parses a text once, and keeps it as a program in postfix order, so that no depth of nesting
costs any recursion. For each request, `placeholders` runs that program with the request's names
and values, handing each operator to whoever builds the result:

    a = :v AND NOT b < :w   is   a :v = b :w < NOT AND

- `conditions` builds conditions and filters, and `keys` a query's key condition.
- `updates` builds updates, and `paths` projections.
- `legacy` turns the parameters that came before expressions into the same things.

All that can be known without a row is checked here, and is refused in DynamoDB's words.
"""
