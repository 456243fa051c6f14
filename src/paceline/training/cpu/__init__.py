"""Fast paths between CPU ranks on one host, through pipes and shared memory."""
