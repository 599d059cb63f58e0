"""Images that are related to one another: finding them, keeping them on one side of a split, and knowing them again."""
