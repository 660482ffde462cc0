# Three nodes and a spare, with the rendezvous in a pod of its own, so that any node may be drained
# or lost. Set the image, and give each job its own names, labels and --rdzv-id. Then:
#
#   kubectl create secret generic train --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f kubernetes_spares.yaml
#
# Afterwards, `kubectl delete -f` this file, since the rendezvous remembers that the job has ended.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  parallelism: 4  # one more than --nnodes
  backoffLimit: 10  # a pod that fails is replaced, and the new one is the next spare
  podFailurePolicy:
    rules:
      - action: Ignore  # a drain or a pre-emption does not count towards that limit
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels: {job: train, part: node}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # to save the kept state, and send it to another node
      containers:
        - name: train
          image: my-training-image
          command: [adjourn, run]
          args:
            - --nnodes=3
            - --nproc-per-node=gpu
            - --rdzv-backend=c10d
            - --rdzv-endpoint=train-rendezvous:29400
            - --rdzv-conf=is_host=0
            - --rdzv-id=train
            - --max-restarts=10
            - --shutdown-timeout=120
            - --events=/tmp/events.jsonl
            - train.py
          env:
            - name: ADJOURN_SECRET
              valueFrom:
                secretKeyRef: {name: train, key: secret}
          readinessProbe:  # a pod counts for the budget below once it trains or stands by
            exec:
              command: [grep, -qE, '"event": "(attempt|spare)"', /tmp/events.jsonl]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm  # NCCL and DataLoader workers need more than a container's 64 MB
          emptyDir: {medium: Memory}
---
# `kubectl drain --delete-emptydir-data` waits until there is a spare.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: train
spec:
  minAvailable: 3  # as --nnodes
  selector:
    matchLabels: {job: train, part: node}
---
# Put this pod on a machine that is not pre-empted. `kubectl drain` evicts it only with --force.
apiVersion: v1
kind: Pod
metadata:
  name: train-rendezvous
  labels: {job: train, part: rendezvous}
  annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
spec:
  terminationGracePeriodSeconds: 1  # as a container's first process, Python ignores SIGTERM
  containers:
    - name: store
      image: my-training-image
      command:
        - python
        - -c
        - |
          import signal, torch.distributed as dist
          store = dist.TCPStore("localhost", 29400, is_master=True, wait_for_workers=False)
          signal.pause()
---
apiVersion: v1
kind: Service
metadata:
  name: train-rendezvous
spec:
  selector: {job: train, part: rendezvous}
  ports: [{port: 29400}]
---
# Torch's own connections have no authentication, so only this job's pods may reach its pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels: {job: train}
  ingress:
    - from:
        - podSelector:
            matchLabels: {job: train}
