"""Towers that a user wrote, which `dsclip.fit` and `dsclip.load` take as `towers=`."""
