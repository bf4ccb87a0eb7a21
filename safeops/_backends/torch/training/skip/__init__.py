"""What `skip` needs in order to vote on a step, and to undo it."""
