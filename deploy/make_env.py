"""Print the secrets that docker-compose.yaml needs, newly generated. It uses only the standard library."""

import base64
import secrets

for name in ("ADMIN_PASSWORD", "POSTGRES_PASSWORD", "REDIS_PASSWORD", "API_SECRET_KEY"):
    print(f"{name}={secrets.token_hex(16)}")
print(f"JWT_SECRET={secrets.token_hex(48)}")
print(f"FERNET_KEY={base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()}")
print("# Written on every job and agent. Rename it before the first run, or never.")
print(f"MLFLEET_DEPLOYMENT=airflow-{secrets.token_hex(4)}")
