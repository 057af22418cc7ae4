"""What the normal sites leave out of the evidence and of each marginal."""
