from tests.servers import anywhere, bucket, gcs, gcs_emulator, minio, s3  # noqa: F401
