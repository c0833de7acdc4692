"""Write a checkpoint's weights in the layout that Hugging Face's libraries load."""
