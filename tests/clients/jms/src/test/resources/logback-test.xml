<!-- The tests provoke many errors, and assert them. -->
<configuration>
  <root level="off"/>
</configuration>
