"""What plugs finegemm into other libraries, by their own extension points."""
