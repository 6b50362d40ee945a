"""Runs an unchanged job under a guard, an audit or a forecast, with every process that it starts.

``outside`` is the launcher's side, and ``inside`` the job's.
"""
