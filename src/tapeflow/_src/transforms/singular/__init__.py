"""Warnings for derivatives that pass through a singular point. See docs/singular-points.md.

A cheap test, in `alarms`, tells that a program has met such a point. Only then do `shadows` follow
its derivatives element by element, to see whether a mask dealt with the point or it hid in a
result. Eager code runs as many programs, so there an `inquiry` carries shadows between them.
"""
