"""What runs in place of an unsound kernel."""
