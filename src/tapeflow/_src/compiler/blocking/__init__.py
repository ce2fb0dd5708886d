"""Computing a large pairwise matrix one block of rows at a time, so that it is never stored.

Attention scores, kernel matrices and logits are far larger than what they are made of, and than
what is made of them. So are their tangents and cotangents, and nothing here tells those apart.
"""
