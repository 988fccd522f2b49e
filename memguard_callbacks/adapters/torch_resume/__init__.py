"""What resuming needs of torch itself, under any trainer."""
