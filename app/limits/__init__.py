"""Who may call, and how much memory, time and how many connections they may take."""
