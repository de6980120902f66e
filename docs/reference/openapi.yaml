openapi: 3.0.3
info:
  title: keelmq
  version: "1"
  description: The routes of `keelmq serve --http`. docs/reference/http.md explains them. Times are in milliseconds.
  license: {name: Apache-2.0}
servers:
  - url: http://localhost:9443
security:
  - basic: []
  - {}
paths:
  /ibmmq/rest/{version}/messaging/qmgr/{qmgr}/queue/{queue}/message:
    parameters:
      - $ref: "#/components/parameters/version"
      - $ref: "#/components/parameters/qmgr"
      - $ref: "#/components/parameters/queue"
    post:
      summary: Put a message
      parameters: &put-headers
        - $ref: "#/components/parameters/csrf"
        - {name: ibm-mq-md-correlationId, in: header, schema: {type: string}}
        - {name: ibm-mq-md-expiry, in: header, schema: {type: string}}
        - {name: ibm-mq-md-persistence, in: header, schema: {type: string}}
        - {name: ibm-mq-md-priority, in: header, schema: {type: string}}
        - {name: ibm-mq-md-replyTo, in: header, schema: {type: string}}
        - {name: ibm-mq-usr, in: header, schema: {type: string}}
        - {name: keelmq-key, in: header, schema: {type: string}}
        - {name: keelmq-key-sequence, in: header, schema: {type: string}}
        - {name: keelmq-subject, in: header, schema: {type: string}}
        - {name: keelmq-sender-id, in: header, schema: {type: string}}
        - {name: keelmq-amqp-body, in: header, schema: {type: string}}
        - {name: keelmq-dedup-id, in: header, schema: {type: string}}
        - {name: keelmq-delay, in: header, schema: {type: string}}
      requestBody: {$ref: "#/components/requestBodies/Message"}
      responses:
        "201": {$ref: "#/components/responses/Stored"}
        default: {$ref: "#/components/responses/Failure"}
    get:
      summary: Read a message, and leave it on the queue
      parameters:
        - $ref: "#/components/parameters/messageId"
        - $ref: "#/components/parameters/correlationId"
        - $ref: "#/components/parameters/selector"
      responses:
        "200": {$ref: "#/components/responses/Message"}
        "204": {description: There is no such message.}
        default: {$ref: "#/components/responses/Failure"}
    delete:
      summary: Take a message. If the answer is lost, so is the message.
      parameters:
        - $ref: "#/components/parameters/csrf"
        - $ref: "#/components/parameters/messageId"
        - $ref: "#/components/parameters/correlationId"
        - $ref: "#/components/parameters/selector"
        - $ref: "#/components/parameters/wait"
      responses:
        "200": {$ref: "#/components/responses/Message"}
        "204": {description: There is no such message.}
        default: {$ref: "#/components/responses/Failure"}
  /ibmmq/rest/{version}/messaging/qmgr/{qmgr}/queue/{queue}/messagelist:
    parameters:
      - $ref: "#/components/parameters/version"
      - $ref: "#/components/parameters/qmgr"
      - $ref: "#/components/parameters/queue"
    get:
      summary: List the ids and formats of messages
      parameters:
        - $ref: "#/components/parameters/messageId"
        - $ref: "#/components/parameters/correlationId"
        - $ref: "#/components/parameters/selector"
        - {name: limit, in: query, schema: {type: integer, default: 10, maximum: 10000}}
      responses:
        "200": {$ref: "#/components/responses/Json"}
        default: {$ref: "#/components/responses/Failure"}
  /ibmmq/rest/{version}/messaging/qmgr/{qmgr}/topic/{topic}/message:
    parameters:
      - $ref: "#/components/parameters/version"
      - $ref: "#/components/parameters/qmgr"
      - {name: topic, in: path, required: true, schema: {type: string}}
    post:
      summary: Publish a message
      parameters: *put-headers
      requestBody: {$ref: "#/components/requestBodies/Message"}
      responses:
        "201": {$ref: "#/components/responses/Stored"}
        default: {$ref: "#/components/responses/Failure"}
  /ibmmq/rest/{version}/admin/action/qmgr/{qmgr}/mqsc:
    parameters:
      - $ref: "#/components/parameters/version"
      - $ref: "#/components/parameters/qmgr"
    post:
      summary: Run MQSC. A command that fails still gets 200, with overallCompletionCode 2.
      parameters:
        - $ref: "#/components/parameters/csrf"
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Command"}
      responses:
        "200":
          description: One item for each object or message
          content:
            application/json:
              schema: {$ref: "#/components/schemas/CommandResponse"}
        default: {$ref: "#/components/responses/Failure"}
  /keelmq/v1/queues/{queue}/leases:
    parameters:
      - $ref: "#/components/parameters/queue"
    post:
      summary: Lease a message. The answer has the token in the header keelmq-lease.
      parameters:
        - $ref: "#/components/parameters/csrf"
        - $ref: "#/components/parameters/messageId"
        - $ref: "#/components/parameters/correlationId"
        - $ref: "#/components/parameters/selector"
        - $ref: "#/components/parameters/wait"
        - $ref: "#/components/parameters/lease"
      responses:
        "200": {$ref: "#/components/responses/Message"}
        "204": {description: There is no such message.}
        default: {$ref: "#/components/responses/Failure"}
  /keelmq/v1/leases/{token}/{verb}:
    parameters:
      - {name: token, in: path, required: true, schema: {type: string}}
      - {name: verb, in: path, required: true, schema: {type: string, enum: [ack, retry, reject, extend]}}
    post:
      summary: Settle or extend a lease. One that has ended gets 410.
      security: []
      parameters:
        - $ref: "#/components/parameters/csrf"
        - $ref: "#/components/parameters/lease"
        - {name: delay, in: query, description: For retry, schema: {type: integer}}
      requestBody:
        description: For retry and reject, the error's text
        content:
          text/plain:
            schema: {type: string}
      responses:
        2XX: {description: It is done.}
        default: {$ref: "#/components/responses/Failure"}
  /keelmq/v1/status:
    get:
      summary: The figures and findings of `keelmq status --json`
      responses:
        "200": {$ref: "#/components/responses/Json"}
        default: {$ref: "#/components/responses/Failure"}
  /metrics:
    get:
      summary: The metrics, for Prometheus
      responses:
        "200": {description: OpenMetrics text}
        default: {$ref: "#/components/responses/Failure"}
  /healthz:
    get:
      summary: Whether the broker is alive
      security: []
      responses:
        "200": {description: It is so.}
        "503": {description: It is not. The text says why.}
  /readyz:
    get:
      summary: Whether a put could be stored, or a follower could take over
      security: []
      responses:
        "200": {description: It is so.}
        "503": {description: It is not. The text says why.}
  /leaderz:
    get:
      summary: Whether this broker admits clients
      security: []
      responses:
        "200": {description: It is so.}
        "503": {description: It is not. The text says why.}
components:
  securitySchemes:
    basic: {type: http, scheme: basic}
  parameters:
    version: {name: version, in: path, required: true, schema: {type: string, enum: [v3, v2, v1]}}
    qmgr: {name: qmgr, in: path, required: true, schema: {type: string}}
    queue: {name: queue, in: path, required: true, schema: {type: string}}
    csrf: {name: ibm-mq-rest-csrf-token, in: header, required: true, description: Any value, schema: {type: string}}
    messageId: {name: messageId, in: query, schema: {type: string}}
    correlationId: {name: correlationId, in: query, schema: {type: string}}
    selector: {name: selector, in: query, description: A JMS selector, schema: {type: string}}
    wait: {name: wait, in: query, schema: {type: integer}}
    lease: {name: lease, in: query, schema: {type: integer}}
  requestBodies:
    Message:
      content:
        "*/*":
          schema: {type: string, format: binary}
  responses:
    Stored:
      description: The message is on disk.
      headers:
        ibm-mq-md-messageId: {schema: {type: string}}
    Message:
      description: The body, with the message's fields in the headers that a put takes
      content:
        "*/*":
          schema: {type: string, format: binary}
    Json:
      description: The answer
      content:
        application/json: {}
    Failure:
      description: A refusal. With 503, trying again can help.
      content:
        application/json:
          schema:
            type: object
            properties:
              error:
                type: array
                items:
                  type: object
                  properties: {msgId: {type: string}, message: {type: string}, reasonCode: {type: integer}}
  schemas:
    Command:
      type: object
      required: [type]
      properties:
        type: {type: string, enum: [runCommand, runCommandJSON]}
        command: {type: string, example: display}
        qualifier: {type: string, example: qlocal}
        name: {type: string}
        parameters: {type: object, description: "The keywords and their values. For runCommand, it has only `command`."}
        responseParameters: {type: array, items: {type: string}}
    CommandResponse:
      type: object
      properties:
        overallCompletionCode: {type: integer}
        overallReasonCode: {type: integer}
        commandResponse:
          type: array
          items:
            type: object
            properties:
              completionCode: {type: integer}
              reasonCode: {type: integer}
              parameters: {type: object}
              text: {type: array, items: {type: string}}
              message: {type: array, items: {type: string}}
