"""What the backend would gain on a call, and what a change of the user's would add to that."""
