"""Outside memory stores behind the gateway, each driven through its own client.

A driver module has a `Server`, which runs once, and a `Client`, which reaches it directly or through
the gateway. To a client a note is a number and a text, in whatever form its store has for that.
"""
