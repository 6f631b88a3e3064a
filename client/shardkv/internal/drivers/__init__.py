"""How a call waits, which is all that the two clients differ in.

`asynchronous` and `blocking` each have a `Driver`, a `Source` and an `Opens`, with the same names.
Where the first returns something to await, the second waits and returns the result. So `aio.py`,
less its `async` and `await`, is `blocking.py`.

A driver also holds its client's connection. It opens one at first use, and another in a forked
child, so whatever outlives a call asks the driver for the connection each time.
"""
