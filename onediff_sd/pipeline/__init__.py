"""What knows diffusers, transformers and PEFT."""
