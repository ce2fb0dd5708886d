"""AutoGraph: rewrites Python's control flow so that it can depend on traced tensors.

`source` finds a function's syntax tree. `jumps` replaces break, continue and return by flags, and
`rewrite` turns each statement into a call of `conditions` or `loops`, with its blocks as inner
functions. Those calls behave as Python does, until they meet a traced tensor. Then `changes`
finds what the blocks change beside what they assign, and `state` holds the places of it all.
"""
