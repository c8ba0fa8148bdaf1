"""What each tracked person does."""
