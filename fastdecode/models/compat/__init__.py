"""The private names of torch, transformers and PEFT that fastdecode uses."""
