"""What the steps work on: the request, the reply, and the backend between them."""
